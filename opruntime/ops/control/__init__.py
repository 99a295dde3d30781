"""Control flow, and the sequences and optionals that go with it. docs/control-flow.md shows them in use."""
