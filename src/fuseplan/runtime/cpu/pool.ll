; The thread pool. A kernel is void(ptr arguments, i64 task, ptr scratch).
;
; A caller publishes a job by setting `left`, and everyone claims tasks by counting it down. So
; the caller never waits for a worker that is asleep, only for tasks that have been started.
; A claim is met from the thread's own share of the tasks while that lasts. So a thread reads one
; stream, and meets the same data, still in its caches, in the next kernel and the next call.
; Hot counters have a cache line each. pool.py mirrors these layouts. Each family of processors
; has a file that defines @relax and the functions on the float mode.

%Job = type { ptr, ptr, i64 }                        ; kernel, arguments, tasks
%Pool = type {
  i64, [15 x i64],                                   ; 0: tasks left to claim
  i64, [15 x i64],                                   ; 2: tasks not yet finished
  %Job, i64,                                         ; 4: the job; 5: whether a caller holds the pool
  i64, ptr,                                          ; 6: the number of workers; 7: their array
  ptr                                                ; 8: a share for the caller and each worker
}
%Worker = type { i64, ptr, ptr, ptr, i64, [11 x i64] }  ; asleep, lock, scratch, stand-in's, number
%Caller = type { ptr, ptr, ptr }                     ; the pool, scratch, and OpenMP's functions or null
%Share = type { i64, i64, [14 x i64] }               ; tasks left in it, and the task after its last

; CPython's own locks put a thread to sleep on every platform, and need no interpreter lock.
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)

; Whether subnormals are flushed, and how results round, are settings of each thread. Any thread
; may take any task, so each runs with IEEE's defaults.
define internal void @run_task(ptr %kernel, ptr %arguments, i64 %task, ptr %scratch) nounwind {
entry:
  %mode = call i64 @float_mode()
  %default = call i64 @default_float_mode(i64 %mode)
  %is_default = icmp eq i64 %mode, %default
  br i1 %is_default, label %plain, label %switch
plain:
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  ret void
switch:
  call void @set_float_mode(i64 %default)
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  call void @set_float_mode(i64 %mode)
  ret void
}

define internal i64 @share_count(ptr %pool, i64 %tasks) nounwind {
  %workers_at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %workers = load i64, ptr %workers_at
  %threads = add i64 %workers, 1
  %count = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  ret i64 %count
}

; Divide the tasks into even stretches.
define internal void @deal(ptr %pool, i64 %tasks) nounwind {
entry:
  %shares_at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %shares = load ptr, ptr %shares_at
  %count = call i64 @share_count(ptr %pool, i64 %tasks)
  br label %fill
fill:
  %index = phi i64 [ 0, %entry ], [ %next, %fill ]
  %start = phi i64 [ 0, %entry ], [ %end, %fill ]
  %next = add i64 %index, 1
  %scaled = mul i64 %next, %tasks
  %end = udiv i64 %scaled, %count
  %size = sub i64 %end, %start
  %left_at = getelementptr %Share, ptr %shares, i64 %index, i32 0
  %end_at = getelementptr %Share, ptr %shares, i64 %index, i32 1
  store i64 %size, ptr %left_at
  store i64 %end, ptr %end_at
  %more = icmp ult i64 %next, %count
  br i1 %more, label %fill, label %done
done:
  ret void
}

; The task for a claim. There are as many claims as tasks, so some share still has one.
define internal i64 @pick(ptr %pool, i64 %tasks, i64 %thread) nounwind {
entry:
  %shares_at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %shares = load ptr, ptr %shares_at
  %count = call i64 @share_count(ptr %pool, i64 %tasks)
  br label %try
try:
  %turn = phi i64 [ %thread, %entry ], [ %next, %try ]
  %next = add i64 %turn, 1
  %index = urem i64 %turn, %count
  %left_at = getelementptr %Share, ptr %shares, i64 %index, i32 0
  %left = atomicrmw sub ptr %left_at, i64 1 seq_cst
  %found = icmp sgt i64 %left, 0
  br i1 %found, label %done, label %try
done:
  %end_at = getelementptr %Share, ptr %shares, i64 %index, i32 1
  %end = load i64, ptr %end_at
  %task = sub i64 %end, %left
  ret i64 %task
}

; Run tasks until none is left to claim. The caller is thread 0.
define internal void @drain(ptr %pool, ptr %scratch, i64 %thread) nounwind {
entry:
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %job_at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  br label %look
look:
  %left = load atomic i64, ptr %pool seq_cst, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %claim
claim:
  %fewer = sub i64 %left, 1
  %attempt = cmpxchg ptr %pool, i64 %left, i64 %fewer seq_cst seq_cst
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %work, label %look
work:
  ; The job is read only now: holding one of its tasks keeps it from being replaced.
  %job = load %Job, ptr %job_at
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %tasks = extractvalue %Job %job, 2
  %task = call i64 @pick(ptr %pool, i64 %tasks, i64 %thread)
  call void @run_task(ptr %kernel, ptr %arguments, i64 %task, ptr %scratch)
  %ignored = atomicrmw sub ptr %unfinished, i64 1 seq_cst
  br label %look
done:
  ret void
}

; A worker's whole life: drain, spin for a while in case another job follows, then sleep.
define void @work(ptr %pool, ptr %worker) nounwind {
entry:
  %fields = load %Worker, ptr %worker
  %lock = extractvalue %Worker %fields, 1
  %scratch = extractvalue %Worker %fields, 2
  %thread = extractvalue %Worker %fields, 4
  br label %again
again:
  call void @drain(ptr %pool, ptr %scratch, i64 %thread)
  br label %spin
spin:
  %spins = phi i64 [ 0, %again ], [ %more, %idle ]
  %left = load atomic i64, ptr %pool seq_cst, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %idle, label %again
idle:
  call void @relax()
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %more, 4000
  br i1 %patient, label %spin, label %announce
announce:
  store atomic i64 1, ptr %worker seq_cst, align 8
  %late = load atomic i64, ptr %pool seq_cst, align 8
  %quiet = icmp eq i64 %late, 0
  br i1 %quiet, label %sleep, label %retract
retract:
  ; A job came meanwhile. If its caller saw the flag, the lock is being released: take it.
  %unseen = atomicrmw xchg ptr %worker, i64 0 seq_cst
  %seen = icmp eq i64 %unseen, 0
  br i1 %seen, label %sleep, label %again
sleep:
  %ignored = call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %again
}

define internal void @wake(ptr %pool, i64 %wanted) nounwind {
entry:
  %count_at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %workers_at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %count = load i64, ptr %count_at
  %workers = load ptr, ptr %workers_at
  %limit = call i64 @llvm.umin.i64(i64 %count, i64 %wanted)
  br label %check
check:
  %index = phi i64 [ 0, %entry ], [ %next, %visit ], [ %next, %release ]
  %finished = icmp eq i64 %index, %limit
  br i1 %finished, label %done, label %visit
visit:
  %next = add i64 %index, 1
  %worker = getelementptr %Worker, ptr %workers, i64 %index
  %asleep = atomicrmw xchg ptr %worker, i64 0 seq_cst
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %check, label %release
release:
  %lock_at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %lock = load ptr, ptr %lock_at
  call void @PyThread_release_lock(ptr %lock)
  br label %check
done:
  ret void
}

; A member of OpenMP's team stands in for a worker, which may still be awake and helping. The
; caller is member 0.
define internal void @member(ptr %team) nounwind {
entry:
  %fields = load { ptr, ptr, ptr }, ptr %team
  %pool = extractvalue { ptr, ptr, ptr } %fields, 0
  %own = extractvalue { ptr, ptr, ptr } %fields, 1
  %ask = extractvalue { ptr, ptr, ptr } %fields, 2
  %number = call i32 %ask()
  %leads = icmp eq i32 %number, 0
  br i1 %leads, label %run, label %borrow
borrow:
  %workers_at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %workers = load ptr, ptr %workers_at
  %index = sub i32 %number, 1
  %scratch_at = getelementptr %Worker, ptr %workers, i32 %index, i32 3
  %borrowed = load ptr, ptr %scratch_at
  br label %run
run:
  %scratch = phi ptr [ %own, %entry ], [ %borrowed, %borrow ]
  %thread = zext i32 %number to i64
  call void @drain(ptr %pool, ptr %scratch, i64 %thread)
  ret void
}

; Run every task of a job.
define i32 @run(ptr %caller_at, ptr %job_at) nounwind {
entry:
  %team = alloca { ptr, ptr, ptr }
  %caller = load %Caller, ptr %caller_at
  %pool = extractvalue %Caller %caller, 0
  %scratch = extractvalue %Caller %caller, 1
  %openmp = extractvalue %Caller %caller, 2
  %job = load %Job, ptr %job_at
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %tasks = extractvalue %Job %job, 2
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %held = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %single = icmp eq i64 %tasks, 1
  br i1 %single, label %alone, label %take
take:
  %was_held = atomicrmw xchg ptr %held, i64 1 seq_cst
  %free = icmp eq i64 %was_held, 0
  br i1 %free, label %publish, label %alone
alone:
  %task = phi i64 [ 0, %entry ], [ 0, %take ], [ %next, %alone ]
  call void @run_task(ptr %kernel, ptr %arguments, i64 %task, ptr %scratch)
  %next = add i64 %task, 1
  %more = icmp ult i64 %next, %tasks
  br i1 %more, label %alone, label %done
publish:
  %shared_job = getelementptr %Pool, ptr %pool, i32 0, i32 4
  store %Job %job, ptr %shared_job
  call void @deal(ptr %pool, i64 %tasks)
  store atomic i64 %tasks, ptr %unfinished seq_cst, align 8
  store atomic i64 %tasks, ptr %pool seq_cst, align 8
  %ours = icmp eq ptr %openmp, null
  br i1 %ours, label %with_workers, label %with_openmp
with_workers:
  %others = sub i64 %tasks, 1
  call void @wake(ptr %pool, i64 %others)
  call void @drain(ptr %pool, ptr %scratch, i64 0)
  br label %wait
with_openmp:
  %entries = load { ptr, ptr }, ptr %openmp
  %parallel = extractvalue { ptr, ptr } %entries, 0
  %ask = extractvalue { ptr, ptr } %entries, 1
  %with_pool = insertvalue { ptr, ptr, ptr } poison, ptr %pool, 0
  %with_scratch = insertvalue { ptr, ptr, ptr } %with_pool, ptr %scratch, 1
  %whole = insertvalue { ptr, ptr, ptr } %with_scratch, ptr %ask, 2
  store { ptr, ptr, ptr } %whole, ptr %team
  %count_at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %count = load i64, ptr %count_at
  %workers = trunc i64 %count to i32
  %members = add i32 %workers, 1
  call void %parallel(ptr @member, ptr %team, i32 %members, i32 0)
  br label %wait
wait:
  %pending = load atomic i64, ptr %unfinished seq_cst, align 8
  %finished = icmp eq i64 %pending, 0
  br i1 %finished, label %give_back, label %idle
idle:
  call void @relax()
  br label %wait
give_back:
  store atomic i64 0, ptr %held seq_cst, align 8
  br label %done
done:
  ret i32 0
}

declare i64 @llvm.umin.i64(i64, i64)
