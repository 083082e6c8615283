"""What a pod's status, Events and log say about it, whichever controller made it."""
