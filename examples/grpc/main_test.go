package main

func Example() {
	main()
	// Output:
	// *grpcfab.Client: SERVING
	// *grpc.ClientConn: SERVING
}
