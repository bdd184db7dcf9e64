"""The scheduler's, edge's and cloud's cores under a virtual clock, and the forecasts that they give."""
