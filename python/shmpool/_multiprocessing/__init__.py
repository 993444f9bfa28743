"""The processes, pipes, queues and task pools of multiprocessing. Nothing here imports torch."""
