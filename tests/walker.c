/* The env of tests/walker.py behind the plain C interface. */
#include <pthread.h>
#include <string.h>
#include <time.h>

#include "pyacrl/env_abi.h"

typedef struct {
  int64_t cliff, delay; /* where it fails; nanoseconds that a step sleeps */
} Constants;

typedef struct {
  uint64_t stream;
  int64_t x, y;
  uint64_t thread;
} State;

static int64_t draw(State* state, int64_t below) {
  state->stream = state->stream * 6364136223846793005u + 1442695040888963407u;
  return (int64_t)(state->stream >> 33) % below;
}

static void show(const State* state, PyacrlEnvCall* call) {
  float* row = call->observation;
  memset(row, 0, 5 * sizeof(float));
  row[0] = (float)state->x;
  row[1] = (float)state->y;
  row[2 + state->x % 3] = 1;
  const uint8_t mask[] = {state->x > 0, 1, 1, 1, state->y < 2};
  memcpy(call->action_mask, mask, sizeof mask);
  call->info[0] = (double)state->x;
}

int32_t reset(const void* constants, PyacrlEnvCall* call) {
  State* state = call->state;
  state->x = draw(state, 3);
  state->y = 0;
  show(state, call);
  return 0;
}

int32_t step(const void* given, PyacrlEnvCall* call) {
  const Constants* constants = given;
  const int64_t* action = call->action;
  State* state = call->state;
  if (constants->delay) {
    nanosleep(&(struct timespec){0, constants->delay}, 0);
    state->thread = (uint64_t)pthread_self();
  }
  state->x += action[0] - 1 + draw(state, 2);
  state->y += action[1];
  if (state->x < 0 || state->y > 2) return 1;
  if (state->x == constants->cliff) return 2;
  show(state, call);
  call->reward = 0.1 * (double)(action[0] + state->y);
  call->terminated = state->x >= 6;
  if (call->terminated) call->info[1] = state->y == 2;
  return 0;
}

/* For a Box: it shows the action that it was given. */
int32_t echo(const void* constants, PyacrlEnvCall* call) {
  for (int k = 0; k < 2; ++k)
    ((double*)call->observation)[k] = call->action ? ((const float*)call->action)[k] : 0;
  return 0;
}
