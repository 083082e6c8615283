"""Logs that outlast their pods, in VictoriaLogs or Loki."""
