/* The loops that run once for each small tensor, record or saved value, and libcurl's progress
 * callbacks. _kernels.pyi says what the loops return.
 *
 * They take only sound input in its usual form, and report nothing: at anything else they stop,
 * and the Python code, which can do all their work, goes on and finds the words.
 */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define WITH_CRC __attribute__((target("sse4.2")))
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define WITH_CRC
#define HAS_CRC 1
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#else
#define WITH_CRC
#define HAS_CRC 0
#define CRC_WORD(crc, word) ((void)(word), (crc))
#define CRC_BYTE(crc, byte) ((void)(byte), (crc))
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#define WITH_AVX2 __attribute__((target("avx2")))
#define HAS_AVX2 __builtin_cpu_supports("avx2")
#else
#define WITH_AVX2
#define HAS_AVX2 0
#endif

#define MASK_DELTA 0xA282EAD8u
#define LONGEST_KEY 1024

typedef struct {
    const uint8_t *at, *end;
} Cursor;

static uint32_t load32(const uint8_t *at) {
    return at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

static uint64_t load64(const uint8_t *at) { return load32(at) | (uint64_t)load32(at + 4) << 32; }

static uint64_t left(const Cursor *cursor) { return (uint64_t)(cursor->end - cursor->at); }

/* Appends, and gives up the caller's reference. */
static int push(PyObject *list, PyObject *item) {
    int result = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return result;
}

/* Records */

WITH_CRC static uint32_t masked_crc(const uint8_t *data, uint64_t size) {
    uint64_t state = 0xFFFFFFFFu;
    for (; size >= 8; data += 8, size -= 8) state = CRC_WORD(state, load64(data));
    for (; size; data++, size--) state = CRC_BYTE((uint32_t)state, *data);
    uint32_t crc = ~(uint32_t)state;
    return (crc >> 15 | crc << 17) + MASK_DELTA;
}

static PyObject *split_records(PyObject *module, PyObject *arguments) {
    Py_buffer view;
    unsigned long long longest;
    if (!PyArg_ParseTuple(arguments, "y*K", &view, &longest)) return NULL;
    const uint8_t *start = view.buf;
    Cursor rest = {start, start + view.len};
    PyObject *records = PyList_New(0);
    while (records && HAS_CRC && left(&rest) >= 16) {
        uint64_t size = load64(rest.at);
        const uint8_t *data = rest.at + 12;
        if (size > longest || size > left(&rest) - 16) break;
        if (masked_crc(rest.at, 8) != load32(rest.at + 8)) break;
        if (masked_crc(data, size) != load32(data + size)) break;
        if (push(records, PyBytes_FromStringAndSize((const char *)data, (Py_ssize_t)size)) < 0)
            Py_CLEAR(records);
        rest.at = data + size + 4;
    }
    Py_ssize_t used = rest.at - start;
    PyBuffer_Release(&view);
    return records ? Py_BuildValue("Nn", records, used) : NULL;
}

/* Tables */

/* Takes numbers below 2 to the 63rd. */
static int varint(Cursor *cursor, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 63 && left(cursor); shift += 7) {
        uint8_t byte = *cursor->at++;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return 1;
    }
    return 0;
}

static PyObject *split_block(PyObject *module, PyObject *arguments) {
    const char *block;
    Py_ssize_t length, stop;
    if (!PyArg_ParseTuple(arguments, "y#n", &block, &length, &stop)) return NULL;
    if (stop < 0 || stop > length) Py_RETURN_NONE;
    Cursor rest = {(const uint8_t *)block, (const uint8_t *)block + stop};
    char key[LONGEST_KEY];
    uint64_t key_size = 0, shared, fresh, size, all_shared = 0;
    PyObject *keys = PyList_New(0), *values = PyList_New(0), *result = NULL;
    if (!keys || !values) goto end;
    while (left(&rest)) {
        if (!(varint(&rest, &shared) && varint(&rest, &fresh) && varint(&rest, &size)) ||
            shared > key_size || fresh > LONGEST_KEY - shared || fresh + size > left(&rest) ||
            (all_shared += shared) > 64 * (uint64_t)length) {
            result = Py_NewRef(Py_None);
            goto end;
        }
        memcpy(key + shared, rest.at, fresh);
        key_size = shared + fresh;
        const char *value = (const char *)rest.at + fresh;
        if (push(keys, PyBytes_FromStringAndSize(key, (Py_ssize_t)key_size)) < 0 ||
            push(values, PyBytes_FromStringAndSize(value, (Py_ssize_t)size)) < 0)
            goto end;
        rest.at += fresh + size;
    }
    result = PyTuple_Pack(2, keys, values);
end:
    Py_XDECREF(keys);
    Py_XDECREF(values);
    return result;
}

/* V2 entries */

enum { SHARD, OFFSET, SIZE, CRC, COLUMNS };

static int has_tag(Cursor *cursor, uint8_t tag) {
    if (!left(cursor) || *cursor->at != tag) return 0;
    cursor->at++;
    return 1;
}

static int number_field(Cursor *cursor, uint8_t tag, uint64_t *value) {
    *value = 0;
    return !has_tag(cursor, tag) || varint(cursor, value);
}

/* Takes fields 1 to 6 in order, and then only opaque ones that TensorFlow does not define.
 * Gives the length of the first two, the type and the shape; or -1 for any other entry. */
static Py_ssize_t parse_entry(Cursor entry, uint64_t row[COLUMNS]) {
    const uint8_t *start = entry.at;
    uint64_t number, size;
    if (!number_field(&entry, 0x08, &number)) return -1;
    if (!number_field(&entry, 0x12, &size) || size > left(&entry)) return -1;
    entry.at += size;
    Py_ssize_t head = entry.at - start;
    if (!number_field(&entry, 0x18, &row[SHARD]) || row[SHARD] > INT32_MAX) return -1;
    if (!number_field(&entry, 0x20, &row[OFFSET])) return -1;
    if (!number_field(&entry, 0x28, &row[SIZE])) return -1;
    if (!has_tag(&entry, 0x35) || left(&entry) < 4) return -1;
    uint32_t rotated = load32(entry.at) - MASK_DELTA;
    row[CRC] = (uint32_t)(rotated >> 17 | rotated << 15);
    for (entry.at += 4; left(&entry); entry.at += size) {
        const uint8_t *tag = entry.at;
        if (!varint(&entry, &number) || entry.at - tag > 4) return -1;
        if (number >> 3 <= 7 || (number & 7) != 2) return -1;
        tag = entry.at;
        if (!varint(&entry, &size) || entry.at - tag > 4 || size > left(&entry)) return -1;
    }
    return head;
}

static PyObject *split_entries(PyObject *module, PyObject *values) {
    Py_ssize_t count = PyList_Size(values);
    if (count < 0) return NULL;
    uint64_t row[COLUMNS];
    PyObject *heads = PyList_New(0), *result = NULL;
    PyObject *rows = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof row);
    if (!heads || !rows) goto end;
    char *next_row = PyBytes_AsString(rows);
    for (Py_ssize_t number = 0; number < count; number++, next_row += sizeof row) {
        PyObject *value = PyList_GetItem(values, number);
        char *data;
        Py_ssize_t size;
        if (!value || PyBytes_AsStringAndSize(value, &data, &size) < 0) goto end;
        Py_ssize_t head = parse_entry((Cursor){(uint8_t *)data, (uint8_t *)data + size}, row);
        if (head < 0) memset(row, 0xFF, sizeof row);
        memcpy(next_row, row, sizeof row);
        if (push(heads, head < 0 ? Py_NewRef(value) : PyBytes_FromStringAndSize(data, head)) < 0)
            goto end;
    }
    result = PyTuple_Pack(2, heads, rows);
end:
    Py_XDECREF(heads);
    Py_XDECREF(rows);
    return result;
}

/* Values. This keeps the GIL, which takes longer to get back than a megabyte takes to scan. */

static inline Py_ALWAYS_INLINE uint64_t any_sums(Cursor rest, uint64_t kept, uint64_t addend) {
    enum { WORDS = 16 }; /* Compilers turn a loop of fixed length into vector instructions. */
    uint64_t word, sums[WORDS] = {0}, last[WORDS] = {0}, all = 0;
    for (; left(&rest) >= sizeof sums; rest.at += sizeof sums)
        for (int n = 0; n < WORDS; n++) {
            memcpy(&word, rest.at + n * sizeof word, sizeof word);
            sums[n] |= (word & kept) + addend;
        }
    if (left(&rest)) memcpy(last, rest.at, left(&rest));
    for (int n = 0; n < WORDS; n++) all |= sums[n] | ((last[n] & kept) + addend);
    return all;
}

WITH_AVX2 static uint64_t any_sums_avx2(Cursor rest, uint64_t kept, uint64_t addend) {
    return any_sums(rest, kept, addend);
}

static PyObject *carries(PyObject *module, PyObject *arguments) {
    Py_buffer view;
    unsigned long long signs, addend;
    if (!PyArg_ParseTuple(arguments, "y*KK", &view, &signs, &addend)) return NULL;
    Cursor data = {view.buf, (const uint8_t *)view.buf + view.len};
    uint64_t all = HAS_AVX2 ? any_sums_avx2(data, ~signs, addend) : any_sums(data, ~signs, addend);
    PyBuffer_Release(&view);
    return PyBool_FromLong((all & signs) != 0);
}

/* Transfers. libcurl calls these two without the GIL, and another thread reads the count. */

Py_EXPORTED_SYMBOL int tensorvfs_count_request(int64_t *count, char *server, char *client,
                                               int server_port, int client_port) {
    *count = 1;
    return 0;
}

Py_EXPORTED_SYMBOL int tensorvfs_count_bytes(int64_t *count, int64_t to_receive, int64_t received,
                                             int64_t to_send, int64_t sent) {
    if (*count) *count = 1 + received + sent;
    return 0;
}

static PyMethodDef methods[] = {
    {"split_records", split_records, METH_VARARGS, NULL},
    {"split_block", split_block, METH_VARARGS, NULL},
    {"split_entries", split_entries, METH_O, NULL},
    {"carries", carries, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
