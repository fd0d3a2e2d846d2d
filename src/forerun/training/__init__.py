"""`forerun train`: makes data with the engine, fits a drafter to it, and judges the result."""
