/* What TVM's kernels expect of its runtime, under the names that they use for it. */
#include "executor.h"

void *take_workspace(int device_type, int device, uint64_t bytes, int code, int bits) {
  Workspace **at = &this_thread->workspaces;
  while (*at && (*at)->is_used) at = &(*at)->next;
  if (!*at && !(*at = calloc(1, sizeof **at))) {
    fail(TUNEFLEET_RUN_FAILED, "there is no memory left");
    return NULL;
  }
  (*at)->is_used = true;
  return reserve(&(*at)->buffer, bytes);
}

int return_workspace(int device_type, int device, void *data) {
  Workspace *each = this_thread->workspaces;
  while (each->buffer.data != data) each = each->next;
  each->is_used = false;
  return 0;
}

/* A kernel that fails returns none of its own. */
void reclaim_workspaces(Thread *thread) {
  for (Workspace *each = thread->workspaces; each; each = each->next) each->is_used = false;
}

void free_workspaces(Thread *thread) {
  for (Workspace *each; (each = thread->workspaces); free(each)) {
    thread->workspaces = each->next;
    free(each->buffer.data);
  }
}

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  char text[900] = "";
  for (int32_t n = 0; n < count; n++)
    if (parts[n]) strncat(text, parts[n], sizeof text - 1 - strlen(text));
  fail(TUNEFLEET_RUN_FAILED, "a kernel failed: %s", text);
}

static void set_error(const char *kind, const char *text) {
  // For a workspace that it did not get, a kernel knows less than we do.
  if (!this_thread->error->code) TVMFFIErrorSetRaisedFromCStrParts(kind, &text, 1);
}

static int barrier(int task, Group *group) {
  return group->task_count == 1 ? 0 : fail(TUNEFLEET_RUN_FAILED, "a kernel's threads need a barrier");
}

void *__TVMBackendAllocWorkspace = take_workspace;
void *__TVMBackendFreeWorkspace = return_workspace;
void *__TVMBackendParallelLaunch = pool_launch;
void *__TVMBackendParallelBarrier = barrier;
void *__TVMFFIErrorSetRaisedFromCStr = set_error;
