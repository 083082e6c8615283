"""This package chooses an entry of a task's resources, creates the job, and moves it between clusters."""
