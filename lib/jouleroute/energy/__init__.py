"""The method: find a meter, record its raw log, and read joules from that log."""
