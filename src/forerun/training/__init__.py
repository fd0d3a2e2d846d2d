"""`forerun train`: generates data with the engine, trains a drafter on it, and measures it."""
