"""An outcome's figures as tables, each with a description of how to draw it."""
