"""The paper's refined vote."""

from logifold.voting.refined.rule import Refined as Refined
