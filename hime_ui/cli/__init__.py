"""The `hime` command. Each command imports torch only when it runs."""
