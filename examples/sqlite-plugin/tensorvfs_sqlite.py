"""``sqlite://``: a writable filesystem in one SQLite file."""

import os
import sqlite3
import time
from contextlib import closing, contextmanager

from tensorvfs import errors
from tensorvfs import filesystem_api as api

CHUNK = 1 << 20
# A replaced file gets a new id, and AUTOINCREMENT never reuses one, so the id is a version.
SCHEMA = """PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS files (id INTEGER PRIMARY KEY AUTOINCREMENT, path UNIQUE, mtime, length);
CREATE TABLE IF NOT EXISTS chunks (file REFERENCES files ON DELETE CASCADE, start, content,
    PRIMARY KEY (file, start));"""


@contextmanager
def connect(database):
    """One connection and one transaction per call, so threads and forks share nothing."""
    try:
        with closing(sqlite3.connect(database, timeout=60)) as db, db:
            db.executescript(SCHEMA)
            yield db
    except sqlite3.Error as error:
        raise errors.UnknownError(f"{database}: {error}") from error


class Reader(api.RandomAccessFile):
    def __init__(self, database, statistics):
        self.database, self.statistics = database, statistics

    def read_into(self, offset, buffer):
        end = max(offset, min(offset + len(buffer), self.statistics.length))
        sql = "SELECT content FROM chunks WHERE file = ? AND start > ? AND start < ? ORDER BY start"
        with connect(self.database) as db:
            rows = db.execute(sql, [int(self.statistics.version), offset - CHUNK, end]).fetchall()
        content = b"".join(chunk for (chunk,) in rows)[offset % CHUNK :][: end - offset]
        if len(content) < end - offset:
            raise errors.AbortedError("the file was replaced while it was open")
        buffer[: len(content)] = content
        return len(content)

    def stat(self):
        return self.statistics


class Writer(api.WritableFile):
    def __init__(self, database, path):
        self.database, self.path, self.content = database, path, bytearray()

    def append(self, data):
        self.content += data

    def sync(self):
        with connect(self.database) as db:
            sql = "REPLACE INTO files (path, mtime, length) VALUES (?, ?, ?)"
            file = db.execute(sql, [self.path, time.time_ns(), len(self.content)]).lastrowid
            for start in range(0, len(self.content), CHUNK):
                chunk = self.content[start : start + CHUNK]
                db.execute("INSERT INTO chunks VALUES (?, ?, ?)", [file, start, chunk])

    def close(self):
        self.sync()


class SQLiteFilesystem(api.Filesystem):
    guarantees = api.Guarantees(atomic_put=True, pinned_reads=True)
    read_hints = api.ReadHints(piece_size=4 * CHUNK, max_gap=CHUNK)
    declared_options = (api.Option("database", str, "files.sqlite", "The SQLite file."),)

    def init(self):
        self.database = os.path.abspath(self.options["database"])

    def stat(self, path):
        sql = "SELECT id, mtime, length FROM files WHERE path = ?"
        for row, mtime, length in self.query(sql, path):
            return api.FileStatistics(
                length=length, mtime_nsec=mtime, is_directory=False, version=str(row)
            )
        if path and not self.names_in(path):
            raise FileNotFoundError("no such file or directory")
        return api.FileStatistics(length=0, mtime_nsec=0, is_directory=True)

    def get_children(self, path):
        if not self.is_directory(path):
            raise NotADirectoryError("it is a file")
        return self.names_in(path)

    def new_random_access_file(self, path):
        if (statistics := self.stat(path)).is_directory:
            raise IsADirectoryError("it is a directory")
        return Reader(self.database, statistics)

    def new_writable_file(self, path):
        if not path or self.names_in(path):
            raise IsADirectoryError("it is a directory")
        return Writer(self.database, path)

    def delete_file(self, path):
        self.get_file_size(path)  # Raises unless it is a file.
        self.query("DELETE FROM files WHERE path = ?", path)

    def names_in(self, directory):
        prefix = f"{directory}/" if directory else ""
        rows = self.query("SELECT path FROM files WHERE instr(path, ?) = 1", prefix)
        return sorted({path.removeprefix(prefix).split("/")[0] for (path,) in rows})

    def query(self, sql, *values):
        with connect(self.database) as db:
            return db.execute(sql, values).fetchall()
