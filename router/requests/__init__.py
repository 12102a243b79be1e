"""What every API shares: a request is checked, admitted, sent to the engine and decoded."""
