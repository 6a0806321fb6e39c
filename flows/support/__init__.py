"""What the commands share: arguments, configs, the terminal, servers and running tasks."""
