"""A loaded model, and the two ways to run it: `generate` and `teacher_force`."""
