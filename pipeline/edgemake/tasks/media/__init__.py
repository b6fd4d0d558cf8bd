"""What the tasks that listen or look have in common."""
