"""Follow JobSets over time, through informers."""
