"""The process that runs the workflows: its plugin, its background loops, its health and its logs."""
