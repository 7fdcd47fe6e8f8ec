"""Loading a vision-language model and running it. Only this package knows model families."""
