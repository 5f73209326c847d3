"""Each page is a module with a function `show`, and the template of the same name.

A module is imported when its page is first opened, so the map does not wait for the others.
"""

PAGES = ("map", "node", "teams", "queue", "jobs", "idle", "use")
