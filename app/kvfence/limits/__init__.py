"""What keeps one tenant from crowding out another."""
