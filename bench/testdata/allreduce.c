// The MPI twin of timeAllReduce in coll.go. Its arguments are bytes and seconds.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
	MPI_Init(&argc, &argv);
	int rank, n = atoi(argv[1]) / sizeof(float);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	float *data = malloc(n * sizeof(float));
	for (int i = 0; i < n; i++)
		data[i] = 1;
	for (int calls = 1;; calls *= 2) {
		MPI_Barrier(MPI_COMM_WORLD);
		double start = MPI_Wtime();
		for (int i = 0; i < calls; i++)
			MPI_Allreduce(MPI_IN_PLACE, data, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
		double took = MPI_Wtime() - start;
		MPI_Allreduce(MPI_IN_PLACE, &took, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
		if (calls > 1 && took >= atof(argv[2]) / 2) {
			if (rank == 0)
				printf("%f\n", took / calls * 1e6);
			break;
		}
	}
	fflush(stdout);
	return MPI_Finalize();
}
