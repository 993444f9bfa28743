"""The pipes, queues and task pools of multiprocessing, as carriers of messages."""
