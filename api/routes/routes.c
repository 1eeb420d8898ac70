#include "api/routes/routes.h"

#include "api/infer/infer.h"
#include "api/infer/staging.h"

#define ROUTE(method_, path_, step_, id_, summary_, ...)                                           \
    {                                                                                              \
        .method = (method_), .path = (path_), .step = (step_), .id = (id_), .summary = (summary_), \
        __VA_ARGS__                                                                                \
    }
#define QUERY(...) .query = JSON_KEYS(__VA_ARGS__)

#define LOCAL .needs_shm = true, .needs_unix = true
#define SEQUENCE "/v2/caches/{cache}/sequences/{id}"

/* The five routes of one kind of shared memory. */
#define REGION_ROUTE(method, kind, path, ...)                                                      \
    ROUTE(method, "/v2/" #kind "sharedmemory" path, __VA_ARGS__, .needs_shm = true)
#define REGION_ROUTES(kind, Kind, noun, what)                                                      \
    REGION_ROUTE("POST", kind, "/region/{region}/register", route_register_##kind##_region,        \
                 "register_" #kind "_region", "Register " what, .body = BODY_JSON,                 \
                 .request = #Kind "RegionRequest", .reply = "Empty"),                              \
        REGION_ROUTE("POST", kind, "/region/{region}/unregister", route_unregister_regions,        \
                     "unregister_" #kind "_region", "Unregister a " noun, .body = BODY_JSON,       \
                     .request = "Empty", .reply = "Empty"),                                        \
        REGION_ROUTE("POST", kind, "/unregister", route_unregister_regions,                        \
                     "unregister_" #kind "_regions", "Unregister every " noun, .body = BODY_JSON,  \
                     .request = "Empty", .reply = "Empty"),                                        \
        REGION_ROUTE("GET", kind, "/region/{region}/status", route_list_regions,                   \
                     "get_" #kind "_region", "Describe a " noun, .reply = #Kind "RegionList"),     \
        REGION_ROUTE("GET", kind, "/status", route_list_regions, "list_" #kind "_regions",         \
                     "List the " noun "s", .reply = #Kind "RegionList")

/* The first path that matches wins, so inference leads and /v2/models/stats precedes {op}. */
const route_t routes[] = {
    ROUTE("POST", "/v2/models/{op}/infer", route_infer, "infer", "Run an op", .body = BODY_TENSORS,
          .on_progress = staging_on_progress, .request = "InferenceRequest",
          .reply = "InferenceReply", .reply_type = CONTENT_BYTES),
    ROUTE("GET", "/v2/models/stats", route_model_stats, "list_stats", "Statistics of every op",
          .reply = "Statistics"),
    ROUTE("GET", "/v2/models/{op}", route_model_metadata, "get_op", "Describe an op's tensors",
          .reply = "ModelMetadata"),
    ROUTE("GET", "/v2/models/{op}/config", route_model_config, "get_op_config",
          "Describe an op as a model configuration", .reply = "ModelConfig"),
    ROUTE("GET", "/v2/models/{op}/ready", route_model_ready, "op_ready", "Whether an op is served",
          .reply = "Readiness"),
    ROUTE("GET", "/v2/models/{op}/stats", route_model_stats, "op_stats", "Statistics of one op",
          .reply = "Statistics"),
    ROUTE("POST", "/v2/repository/index", route_repository_index, "list_ops", "List the ops",
          .body = BODY_JSON, .request = "IndexRequest", .reply = "Index"),

    ROUTE("GET", "/v2/caches", route_list_caches, "list_caches", "List the caches",
          .reply = "CacheList"),
    ROUTE("PUT", "/v2/caches/{cache}", route_create_cache, "create_cache", "Create a KV cache",
          .body = BODY_JSON, .request = "CacheRequest", .reply = "Cache"),
    ROUTE("GET", "/v2/caches/{cache}", route_get_cache, "get_cache", "Describe a cache",
          .reply = "Cache"),
    ROUTE("DELETE", "/v2/caches/{cache}", route_delete_cache, "delete_cache",
          "Delete a cache and its sequences", .reply = "Empty"),

    ROUTE("GET", "/v2/caches/{cache}/sequences", route_list_sequences, "list_sequences",
          "List a cache's sequences", QUERY("after", "limit"), .reply = "SequenceList"),
    ROUTE("GET", SEQUENCE, route_get_sequence, "get_sequence", "Describe a sequence",
          .reply = "Sequence"),
    ROUTE("DELETE", SEQUENCE, route_delete_sequence, "delete_sequence",
          "Delete a sequence and free its pages", QUERY("epoch"), .ignores_other_keys = true,
          .reply = "Empty"),
    ROUTE("POST", SEQUENCE "/fork", route_fork_sequence, "fork_sequence",
          "Start a sequence that shares this one's pages", .body = BODY_JSON,
          .request = "ForkRequest", .reply = "Sequence"),
    ROUTE("POST", SEQUENCE "/truncate", route_truncate_sequence, "truncate_sequence",
          "Cut every layer of a sequence back", .body = BODY_JSON, .request = "TruncateRequest",
          .reply = "Sequence"),
    ROUTE("POST", SEQUENCE "/claim", route_claim_sequence, "claim_sequence",
          "Raise a sequence's epoch, fencing its earlier writers", .body = BODY_JSON,
          .request = "Empty", .reply = "Sequence"),
    ROUTE("POST", SEQUENCE "/publish", route_publish_sequence, "publish_sequence",
          "Let a sequence's pages be found by their tokens", .body = BODY_JSON,
          .request = "PublishRequest", .reply = "Prefix", .takes_prompt = true),
    ROUTE("POST", "/v2/caches/{cache}/match", route_match_prefix, "match_prefix",
          "Find the longest published prefix", .body = BODY_JSON, .request = "MatchRequest",
          .reply = "Prefix", .takes_prompt = true),
    ROUTE("GET", SEQUENCE "/kv", route_export_sequence, "export_sequence",
          "Read a sequence's KV as a safetensors file", .reply_type = CONTENT_BYTES),
    ROUTE("PUT", SEQUENCE "/kv", route_import_sequence, "import_sequence",
          "Create or replace a sequence from a safetensors file", QUERY("epoch"),
          .ignores_other_keys = true, .body = BODY_STREAM, .reply = "Sequence"),

    ROUTE("POST", "/v2/caches/{cache}/map", route_map_cache, "map_cache",
          "Describe a cache's pools, and pass their file descriptor", .body = BODY_JSON,
          .request = "Empty", .reply = "Mapping", LOCAL),
    ROUTE("POST", "/v2/caches/{cache}/leases", route_take_lease, "take_lease",
          "Reserve pages that the frontend will write", .body = BODY_JSON,
          .request = "LeaseRequest", .reply = "Lease", LOCAL),
    ROUTE("POST", "/v2/caches/{cache}/leases/{lease}/commit", route_commit_lease, "commit_lease",
          "Make a lease's rows part of its sequences", .body = BODY_JSON,
          .request = "CommitRequest", .reply = "Empty", LOCAL),
    ROUTE("DELETE", "/v2/caches/{cache}/leases/{lease}", route_abort_lease, "abort_lease",
          "End a lease without its rows", .reply = "Empty", LOCAL),

    ROUTE("POST", "/v2/tensors", route_upload_tensors, "upload_tensors",
          "Make every tensor of a safetensors file resident", .body = BODY_STREAM,
          .reply = "TensorList"),
    ROUTE("GET", "/v2/tensors", route_list_tensors, "list_tensors", "List the resident tensors",
          .reply = "TensorList"),
    ROUTE("PUT", "/v2/tensors/{tensor}", route_put_tensor, "put_tensor",
          "Make raw bytes, or random data, resident", .body = BODY_STREAM,
          QUERY("datatype", "shape", "fill", "seed", "scale"), .reply = "Tensor"),
    ROUTE("GET", "/v2/tensors/{tensor}", route_get_tensor, "get_tensor",
          "Describe a resident tensor", .reply = "Tensor"),
    ROUTE("DELETE", "/v2/tensors/{tensor}", route_delete_tensor, "delete_tensor",
          "Delete a resident tensor", .reply = "Empty"),
    ROUTE("POST", "/v2/tensors/{tensor}/stack", route_stack_tensors, "stack_tensors",
          "Stack numbered resident tensors into a new one", .body = BODY_JSON,
          .request = "StackRequest", .reply = "Tensor"),
    ROUTE("GET", "/v2/tensors/{tensor}/data", route_get_tensor_data, "get_tensor_data",
          "Read a resident tensor's bytes", .reply_type = CONTENT_BYTES),

    REGION_ROUTES(system, System, "system region", "POSIX shared memory"),
    REGION_ROUTES(cuda, Cuda, "CUDA region", "a CUDA IPC allocation"),

    ROUTE("GET", "/v2", route_server_metadata, "get_server", "Describe the daemon",
          .reply = "Server"),
    ROUTE("GET", "/v2/health/live", route_live, "live", "Whether the device works",
          .reply = "Liveness", .is_public = true, .is_probe = true),
    ROUTE("GET", "/v2/health/ready", route_ready, "ready", "Whether requests are admitted",
          .reply = "Readiness", .is_public = true, .is_probe = true),
    ROUTE("GET", "/metrics", route_metrics, "metrics", "Metrics for Prometheus",
          .reply_type = "text/plain", .is_probe = true),
    ROUTE("GET", "/v2/trace", route_trace, "trace", "Record a Perfetto timeline of the daemon",
          QUERY("seconds"), .reply_type = CONTENT_BYTES),
    ROUTE("GET", "/openapi.json", route_openapi, "openapi", "This description", .reply = "OpenApi"),
};

const size_t num_routes = COUNT_OF(routes);
