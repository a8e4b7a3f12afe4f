"""The cascade of a compressed committee."""

from logifold.voting.cascade.rule import Cascade as Cascade
