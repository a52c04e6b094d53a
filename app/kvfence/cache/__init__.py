"""Which answers are kept, and how they are found and sealed."""
