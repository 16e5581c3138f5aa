"""SQLite has one writer at a time, on a file that the app may share, copy or replace."""
