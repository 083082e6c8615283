"""What operators, sensors, triggers and hooks do once they run. It takes options, never an operator."""
