// Lets test_thread_choice.py, which builds this, feed made-up timings to a ThreadChooser.
#include "runtime/thread_chooser.cpp"

#include "runtime/thread_pool.h"

namespace {
pyacrl::ThreadChooser chooser;
}

extern "C" {
void start() { chooser = {}; }
int threads(int most) { return chooser.threads(most); }
void record(int most, double seconds, double work) { chooser.record(most, seconds, work); }
int useful_threads(int tasks, int threads) { return pyacrl::useful_threads(tasks, threads); }
}
