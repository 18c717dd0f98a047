"""Graph to loops: schedules, vector math, the memory plan, the thread pool and the entry point."""
