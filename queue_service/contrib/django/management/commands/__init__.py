"""Django finds each command by the name of its module."""
