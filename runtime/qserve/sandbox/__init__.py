"""A process for work on untrusted programs, which only a process of its own can hold to limits on time and memory."""
