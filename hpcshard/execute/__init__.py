"""Operations, and the executor that runs their schedules on real arrays."""
