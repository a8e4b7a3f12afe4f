"""The vote by order."""

from logifold.voting.order.rule import Order as Order
