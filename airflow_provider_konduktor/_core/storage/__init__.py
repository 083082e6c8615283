"""Files on their way to a pod."""
