"""Queues in a beanstalkd server. This package is imported only when a URL asks for it."""
