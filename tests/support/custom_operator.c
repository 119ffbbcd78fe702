/* An onnxruntime library with one operator: tests.Reverse, a float32 matrix with each row reversed.

   The wheel has no onnxruntime_c_api.h. None is needed: OrtApi is a table of function pointers
   that only ever grows at its end, so these places hold in every release. */

#include <stddef.h>
#include <stdint.h>

enum {
    CreateCustomOpDomain = 26,
    CustomOpDomain_Add = 27,
    AddCustomOpDomain = 28,
    GetTensorMutableData = 51,
    GetDimensions = 62,
    GetTensorTypeAndShape = 65,
    KernelContext_GetInput = 90,
    KernelContext_GetOutput = 91,
    ReleaseTensorTypeAndShapeInfo = 99,
};
enum { API_VERSION = 8, FLOAT32 = 1, REQUIRED = 0 };

static void *const *api;
#define CALL(function, ...) ((void *(*)(__VA_ARGS__))api[function])

static void compute(void *kernel, void *context) {
    void *input, *output, *info;
    float *x, *y;
    int64_t shape[2];
    CALL(KernelContext_GetInput, void *, size_t, void **)(context, 0, &input);
    CALL(GetTensorTypeAndShape, void *, void **)(input, &info);
    CALL(GetDimensions, void *, int64_t *, size_t)(info, shape, 2);
    CALL(ReleaseTensorTypeAndShapeInfo, void *)(info);
    CALL(KernelContext_GetOutput, void *, size_t, int64_t *, size_t, void **)
    (context, 0, shape, 2, &output);
    CALL(GetTensorMutableData, void *, float **)(input, &x);
    CALL(GetTensorMutableData, void *, float **)(output, &y);
    for (int64_t row = 0, width = shape[1]; row < shape[0]; row++)
        for (int64_t column = 0; column < width; column++)
            y[row * width + column] = x[row * width + width - 1 - column];
}

static void *create(const void *op, const void *table, const void *info) { return (void *)op; }
static void destroy(void *kernel) {}
static const char *name(const void *op) { return "Reverse"; }
static const char *provider(const void *op) { return "CPUExecutionProvider"; }
static int type(const void *op, size_t index) { return FLOAT32; }
static int presence(const void *op, size_t index) { return REQUIRED; }
static size_t count(const void *op) { return 1; }

/* OrtCustomOp. The fields of later versions are left null. */
static struct {
    uint32_t version;
    void *functions[64];
} reverse = {
    API_VERSION,
    {create, name, provider, type, count, type, count, compute, destroy, presence, presence},
};

typedef struct {
    void *const *(*GetApi)(uint32_t version);
} OrtApiBase;

/* Like the functions of OrtApi, returns null or an error. */
void *RegisterCustomOps(void *options, const OrtApiBase *base) {
    void *domain, *error;
    api = base->GetApi(API_VERSION);
    if ((error = CALL(CreateCustomOpDomain, const char *, void **)("tests", &domain))) return error;
    if ((error = CALL(CustomOpDomain_Add, void *, void *)(domain, &reverse))) return error;
    return CALL(AddCustomOpDomain, void *, void *)(options, domain);
}
