"""--record: keeps each call that generated, and writes it as a line that `lockstep verify` replays."""
