"""Making room: whom a job may evict, the search for victims, and its claim on their room."""
