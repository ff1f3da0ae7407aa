/* The plain C interface of an env that runs on the host. Its driver owns time limits and autoreset,
 * and calls it for different envs from many threads at once, without the GIL. */
#pragma once

#include <stdint.h>

typedef struct {
  void* state;        /* one env's own, with its random stream, which a reset continues */
  const void* action; /* int64 [components] from 0, or float32 [size] in bounds; null in a reset */

  /* What the call leaves. The first three describe the state after it. */
  void* observation;    /* one row as pyacrl.spaces.observation_layout stores it; write all of it */
  uint8_t* action_mask; /* [choices] of 0 or 1; null without masks */
  double* info;         /* one for each name, NaN for absent, as they arrive; null without names */
  double reward;        /* these three arrive as 0 */
  uint8_t terminated, truncated;
} PyacrlEnvCall;

/* A reset or a step. It returns 0, or else an error code of the env's own. */
typedef int32_t (*PyacrlEnvFunction)(const void* constants, PyacrlEnvCall* call);
