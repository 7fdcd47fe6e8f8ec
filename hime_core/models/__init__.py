"""Finding and loading checkpoints. Only this package knows model families."""
