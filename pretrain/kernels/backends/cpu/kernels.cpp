// One translation unit, so that one run of the compiler builds everything.
#include "matmul.h"
#include "newton_schulz.h"
#include "attention.h"
#include "rows.h"
#include "recurrent.h"
#include "updates.h"
