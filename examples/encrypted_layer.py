"""A layer that encrypts the content of files with AES-256 in counter mode.

It hides content, but not names or sizes, and it does not detect tampering. It needs `cryptography`.
"""

import os
import re

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from tensorvfs import errors
from tensorvfs import filesystem_api as api

BLOCK = 16
# A stored file is a random first counter, and then this mark and the content, both encrypted.
MARK = b"encrypted file 1"
HEADER = BLOCK + len(MARK)


def cipher_at(key, counter, position):
    """Return a function that encrypts or decrypts from a position on; the two are the same."""
    block = (int.from_bytes(counter) + position // BLOCK) % 2**128
    cipher = Cipher(algorithms.AES256(key), modes.CTR(block.to_bytes(BLOCK))).encryptor()
    cipher.update(bytes(position % BLOCK))
    return cipher.update


class DecryptingReader(api.RandomAccessFile):
    def __init__(self, file, key):
        header = bytearray(HEADER)
        file.read_into(0, memoryview(header))
        self.file, self.key, self.counter = file, key, header[:BLOCK]
        if cipher_at(key, self.counter, 0)(header[BLOCK:]) != MARK:
            raise errors.PermissionDeniedError("it is not encrypted with this key")

    def read_into(self, offset, buffer):
        count = self.file.read_into(HEADER + offset, buffer)
        buffer[:count] = cipher_at(self.key, self.counter, len(MARK) + offset)(buffer[:count])
        return count

    def close(self):
        self.file.close()


class EncryptingWriter(api.WritableFile):
    def __init__(self, file, key):
        counter = os.urandom(BLOCK)
        self.file, self.encrypt = file, cipher_at(key, counter, 0)
        file.append(counter + self.encrypt(MARK))

    def append(self, data):
        self.file.append(self.encrypt(data))

    def flush(self):
        self.file.flush()

    def sync(self):
        self.file.sync()

    def close(self):
        self.file.close()

    def abort(self):
        self.file.abort()


class Encrypted(api.FilesystemWrapper):
    declared_options = (api.Option("key", str, None, "64 hexadecimal digits.", secret=True),)

    def init(self):
        if not re.fullmatch("[0-9a-fA-F]{64}", self.options["key"] or ""):
            raise errors.InvalidArgumentError("set the option key to 64 hexadecimal digits")
        self.key = bytes.fromhex(self.options["key"])
        super().init()

    def wrap_reader(self, path, file):
        return DecryptingReader(file, self.key)

    def wrap_writer(self, path, file):
        return EncryptingWriter(file, self.key)

    def outer_length(self, length):
        return max(0, length - HEADER)
