// Threads that spin between the phases of a stage and sleep between stages.
#pragma once

class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    void wake();
    void rest();

    // Calls work(task, thread) for each task, and returns when all are done. Each thread walks its own
    // run of tasks in order, which keeps its memory stream unbroken, and then takes from the ends of
    // the others'. So a thread that lost its core holds up one task at most.
    template <class Work>
    void run(int tasks, const Work& work) {
        dispatch(tasks, &work,
                 [](const void* context, int task, int thread) { (*static_cast<const Work*>(context))(task, thread); });
    }

    const int threads;

private:
    using Call = void (*)(const void*, int, int);
    void dispatch(int tasks, const void* context, Call call);

    // Hidden, so that no library template is ever compiled with one instruction set's flags.
    struct State;
    State* state;
};
