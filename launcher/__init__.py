"""Starts and stops the processes of a cluster: the services, their ranks, the broker and the relay."""
