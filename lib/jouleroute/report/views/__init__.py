"""Each notebook's tables and figures as functions of a run, so that its cells hold the method."""
