"""Interpret a pod's status, Events and log, whichever controller created the pod."""
