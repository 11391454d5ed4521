"""A trace in other tools' formats. Each format's module has `encode`, which yields its bytes."""
