"""Read the logs of deleted pods from VictoriaLogs or Loki."""
