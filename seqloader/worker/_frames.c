/* The copy that takes uint8 frames into a batch, with any flips and the conversion to float32.
 *
 * It is bound by memory, not arithmetic. An ordinary store first reads the cache line that it is
 * about to overwrite; a streaming store does not, and numpy cannot ask for one. Without AVX2 this
 * file does not compile or does not load, and frames.py leaves the copy to numpy.
 */

#include <Python.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))

enum { FRAME, CHANNEL, ROW, COLUMN, AXES };
enum { TILE = 16, CACHE_LINE = 64, PAGE = 4096, WIDEST = 2048 };

static inline __m128i load(const uint8_t *at) { return _mm_loadu_si128((const __m128i *)at); }

AVX2 static inline __m256 as_floats(__m128i bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
}

AVX2 static inline void put_row(char *target, const uint8_t *row, Py_ssize_t width, int floats) {
    for (Py_ssize_t x = 0; x < width; x += TILE) {
        __m128i bytes = load(row + x);
        if (floats) {
            float *out = (float *)target + x;
            _mm256_stream_ps(out, as_floats(bytes));
            _mm256_stream_ps(out + 8, as_floats(_mm_srli_si128(bytes, 8)));
        } else {
            _mm_stream_si128((__m128i *)(target + x), bytes);
        }
    }
}

/* Four perfect shuffles of its rows transpose a square of 16 by 16 bytes. */
static inline void turn_tile(uint8_t *out, Py_ssize_t width, const uint8_t *in, Py_ssize_t stride) {
    __m128i rows[TILE], mixed[TILE];
    for (int i = 0; i < TILE; i++) rows[i] = load(in + i * stride);
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < TILE / 2; i++) {
            mixed[2 * i] = _mm_unpacklo_epi8(rows[i], rows[i + TILE / 2]);
            mixed[2 * i + 1] = _mm_unpackhi_epi8(rows[i], rows[i + TILE / 2]);
        }
        for (int i = 0; i < TILE; i++) rows[i] = mixed[i];
    }
    for (int i = 0; i < TILE; i++) _mm_storeu_si128((__m128i *)(out + i * width), rows[i]);
}

AVX2 static void copy_plane(char *target, const uint8_t *plane, const Py_buffer *frames,
                            int floats) {
    const Py_ssize_t height = frames->shape[ROW], width = frames->shape[COLUMN];
    const Py_ssize_t down = frames->strides[ROW], across = frames->strides[COLUMN];
    /* The CPU cannot foresee a flipped walk, so ask for this plane of the next frame now. */
    const char *next = (const char *)plane + frames->strides[FRAME] +
                       (down < 0 ? (height - 1) * down : 0) + (across < 0 ? (width - 1) * across : 0);
    uint8_t band[TILE * WIDEST];
    for (Py_ssize_t y = 0; y < height; y++, target += width * (floats ? sizeof(float) : 1)) {
        for (Py_ssize_t x = 0; x < width; x += CACHE_LINE) {
            _mm_prefetch(next + y * width + x, _MM_HINT_T1);
        }
        for (Py_ssize_t x = 0; across != 1 && y % TILE == 0 && x < width; x += TILE) {
            turn_tile(band + x, width, plane + y + x * across, across);
        }
        put_row(target, across == 1 ? plane + y * down : band + y % TILE * width, width, floats);
    }
}

/* Frames have whole rows or whole columns in tiles, and each target frame is one aligned run. */
static int suits(const Py_buffer *target, const Py_buffer *frames) {
    if (target->ndim != AXES || frames->ndim != AXES || strcmp(frames->format, "B") ||
        (strcmp(target->format, "B") && strcmp(target->format, "f")) ||
        memcmp(target->shape, frames->shape, AXES * sizeof(Py_ssize_t))) {
        return 0;
    }
    Py_ssize_t run = target->itemsize;
    for (int axis = COLUMN; axis > FRAME; run *= target->shape[axis--]) {
        if (target->strides[axis] != run) return 0;
    }
    const Py_ssize_t height = frames->shape[ROW], width = frames->shape[COLUMN];
    const uintptr_t alignment = target->itemsize > 1 ? sizeof(__m256) : sizeof(__m128i);
    return ((uintptr_t)target->buf | target->strides[FRAME]) % alignment == 0 && width % TILE == 0 &&
           (frames->strides[COLUMN] == 1 ||
            (frames->strides[ROW] == 1 && height % TILE == 0 && width <= WIDEST));
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    PyObject *to, *from;
    Py_buffer target, frames;
    if (!PyArg_ParseTuple(arguments, "OO", &to, &from)) return NULL;
    if (PyObject_GetBuffer(to, &target, PyBUF_RECORDS)) return NULL;
    if (PyObject_GetBuffer(from, &frames, PyBUF_RECORDS_RO)) {
        PyBuffer_Release(&target);
        return NULL;
    }
    const int suitable = suits(&target, &frames);
    for (Py_ssize_t t = 0; suitable && t < frames.shape[FRAME]; t++) {
        char *out = (char *)target.buf + t * target.strides[FRAME];
        const uint8_t *in = (const uint8_t *)frames.buf + t * frames.strides[FRAME];
        for (Py_ssize_t c = 0; c < frames.shape[CHANNEL]; c++) {
            char *plane = out + c * target.strides[CHANNEL];
            /* Shared memory has small pages. Look up the next frame's now, or each one stalls us. */
            for (Py_ssize_t at = 0; at < target.strides[CHANNEL]; at += PAGE) {
                _mm_prefetch(plane + target.strides[FRAME] + at, _MM_HINT_NTA);
            }
            copy_plane(plane, in + c * frames.strides[CHANNEL], &frames, target.itemsize > 1);
        }
    }
    _mm_sfence(); /* before another process is told that the frames are there */
    PyBuffer_Release(&target);
    PyBuffer_Release(&frames);
    return PyBool_FromLong(suitable);
}

static PyMethodDef methods[] = {
    {"copy", copy, METH_VARARGS, "Copy (T, C, H, W) frames, or return False and do nothing."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_frames", NULL, 0, methods};

PyMODINIT_FUNC PyInit__frames(void) {
    if (!__builtin_cpu_supports("avx2")) return PyErr_Format(PyExc_ImportError, "it needs AVX2");
    return PyModule_Create(&definition);
}
