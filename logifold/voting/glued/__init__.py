"""The glued vote."""

from logifold.voting.glued.rule import Glued as Glued
