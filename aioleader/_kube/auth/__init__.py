"""Which API server to talk to, in which namespace, and as whom. Start at `target.locate`."""
